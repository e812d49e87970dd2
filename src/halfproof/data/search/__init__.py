"""Search benchmarks as BEIR and TREC publish them: queries, documents, and qrels that join them."""
