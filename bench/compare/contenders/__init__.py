"""One module a contender, with a function for each work that it can do. The trailing underscore
keeps a module from being mistaken for the package that it measures."""
