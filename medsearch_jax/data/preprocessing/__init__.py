"""The invertible preprocessing that training and prediction share."""
