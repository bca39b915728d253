"""Sum the velocities of particles, straight from their records."""

import numpy as np

import mgreduce

particles = np.zeros(1000, [(name, "f4") for name in ("x", "y", "z", "vx", "vy", "vz", "mass")])
particles["vx"], particles["vy"], particles["vz"] = 0.5, -1, 2

for name, total in mgreduce.sum_fields(particles, ["vx", "vy", "vz"]).items():
    print(name, total)
