"""The builder: graphs, values, operators, control flow, functions and tracing."""
