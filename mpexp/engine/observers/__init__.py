"""The measurements. Each is a function from a `Bench` to observations, or to the reasons for having none."""
