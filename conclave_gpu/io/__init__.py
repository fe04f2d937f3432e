"""Reading the tables that labs have, and writing the ones that they need."""
