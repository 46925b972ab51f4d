"""Setting declarations with their validation rules, and registries of pluggable components."""
