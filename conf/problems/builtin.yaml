suite: all
