"""Results for people and for CI. A composer makes one document of a result, and a writer turns it into one output."""
