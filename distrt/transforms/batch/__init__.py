"""Find the batch among the axes of a program's inputs."""
