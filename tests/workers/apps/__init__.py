"""The apps that the workers run. A JSON object in the variable SETUP says how."""
