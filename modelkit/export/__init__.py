"""Other views of a model: Python source, diagrams and differences."""
