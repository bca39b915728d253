"""The CF attributes that say where and when a variable's values lie."""

# Those of a grid mapping variable, which define a coordinate reference system.
PROJECTION = (
    "grid_mapping_name",
    "false_easting",
    "false_northing",
    "grid_north_pole_latitude",
    "grid_north_pole_longitude",
    "latitude_of_projection_origin",
    "longitude_of_central_meridian",
    "longitude_of_projection_origin",
    "standard_parallel",
    "straight_vertical_longitude_from_pole",
)
PLACING = ("axis", "bounds", "coordinates", "grid_mapping", *PROJECTION)
