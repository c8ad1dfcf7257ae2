suite: demo
