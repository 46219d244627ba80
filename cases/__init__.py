"""The built-in cases. They use only the public interface of the harness."""
