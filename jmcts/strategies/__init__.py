"""Replaceable components: rules, evaluators, parallel schemes and merges."""
