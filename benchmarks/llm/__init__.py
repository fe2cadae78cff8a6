"""Language models: speed, quality, memory and start-up, against other CPU engines."""
