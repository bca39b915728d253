"""TIFF, with the conventions of GDAL, ImageJ and OME."""
