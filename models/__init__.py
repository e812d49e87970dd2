"""The suite's models and data. They use only halfproof's public interface."""
