"""AIPW and the meta-learners, on cross-fitted nuisance functions."""
