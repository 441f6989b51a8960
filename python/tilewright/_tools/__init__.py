"""What plans, measures, draws and launches: the work behind the commands."""
