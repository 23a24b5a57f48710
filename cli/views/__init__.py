"""What the commands print, drawn with rich."""
