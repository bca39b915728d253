"""The energy in each shell of wavenumbers, with no array of energies or of wavenumbers."""

import numpy as np

import mgreduce

# In place of a simulation's field: two waves, of wavenumbers 5 and 12.
side = 64
z, y, x = (2 * np.pi * own / side for own in np.indices((side,) * 3, sparse=True))
field = 2 * np.sin(3 * x + 4 * y) + np.cos(12 * z)
modes = np.fft.fftn(field, norm="forward")
frequencies = np.fft.fftfreq(side, 1 / side)
kz, ky, kx = np.meshgrid(frequencies, frequencies, frequencies, indexing="ij", sparse=True)

# Both are expressions, which the reduction works out as it reads.
energy = abs(mgreduce.lazy(modes)) ** 2 / 2
wavenumber = np.sqrt(mgreduce.lazy(kz) ** 2 + ky**2 + kx**2)
edges = np.arange(side // 2 + 1) - 0.5
shells = mgreduce.stats_by(energy, wavenumber, ["count", "sum"], bins=edges)

whole = np.sqrt(kz**2 + ky**2 + kx**2)
np.testing.assert_array_equal(shells["count"], np.histogram(whole, edges)[0])
expected = np.histogram(whole, edges, weights=abs(modes) ** 2 / 2)[0]
np.testing.assert_allclose(shells["sum"], expected, atol=1e-14)

print(" k  modes  energy")
for k in np.flatnonzero(shells["sum"] > 1e-12):
    print(f"{k:>2}  {shells['count'][k]:>5}  {shells['sum'][k]:.4f}")
