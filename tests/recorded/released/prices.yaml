models:
  sim: {hit: 0.30, miss: 3.00, output: 15.00}
