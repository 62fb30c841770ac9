"""What the commands do, from settings to a folder of results."""
