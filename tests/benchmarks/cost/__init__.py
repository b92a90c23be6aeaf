"""What the gate costs a request, beside other Python limiters."""
