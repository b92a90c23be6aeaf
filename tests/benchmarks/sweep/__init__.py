"""Generated services, each behind the gate and behind a plain semaphore, in virtual time."""
