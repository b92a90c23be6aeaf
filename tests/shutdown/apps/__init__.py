"""The example services, with reports that run until the test releases them."""
