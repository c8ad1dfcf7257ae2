"""What `analyze` can show, each as an Arrow table: metrics, comparisons, failures and flags."""
