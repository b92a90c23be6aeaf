"""What users configure, checked, and the errors that they see."""
