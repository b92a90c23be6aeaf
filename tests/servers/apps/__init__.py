"""The apps that the servers run and the tests steer."""
