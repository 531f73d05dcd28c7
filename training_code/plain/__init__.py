"""Each recipe family written the usual way: what the fast trainers are checked and timed against."""
