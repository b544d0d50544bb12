"""A simulated GPU for whole programs: one model of the device, and a folder for each client."""
