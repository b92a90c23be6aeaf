"""Two apps with the same endpoints, which the servers run and the tests steer."""
