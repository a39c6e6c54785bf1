"""Code that runs in a program's environment, with that program's libraries and not xtrain's."""
