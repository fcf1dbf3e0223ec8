"""Sample groups, near-duplicates, and the splits and folds that respect them."""
