"""Resolution of the options, the recipe, the data and the device into complete settings."""
