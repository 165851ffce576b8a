"""A caller's work: rules, quotas, choosing a model, generating and embedding. It knows nothing of HTTP."""
