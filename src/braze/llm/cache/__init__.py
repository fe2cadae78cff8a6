"""What layers remember of each sequence: keys and values, or a recurrent state."""
