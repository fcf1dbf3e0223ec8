"""One pure training step, the data that it samples, and the code that compiles and runs it."""
