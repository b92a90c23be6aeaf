"""The gate, its tickets and slots, and the one way in and the one way out."""
