"""Trees, abstract parameters, the context and the run, differentiation, and the dispatch of operators."""
