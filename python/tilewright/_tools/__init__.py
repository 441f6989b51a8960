"""The planning, measuring, drawing and launching behind the commands."""
