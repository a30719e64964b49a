# One causal forest by grf, with intervals, for forest.py.
# Arguments: the data, the file to write, and the number of trees.
arguments <- commandArgs(trailingOnly = TRUE)
data <- data.table::fread(arguments[1], data.table = FALSE)
x <- as.matrix(data[startsWith(names(data), "x")])

forest <- grf::causal_forest(
  x, data$y, data$z, num.trees = as.integer(arguments[3]), compute.oob.predictions = FALSE, seed = 1
)
effects <- predict(forest, estimate.variance = TRUE)

data.table::fwrite(
  data.frame(
    estimate = effects$predictions, std_error = sqrt(effects$variance.estimates),
    expected = forest$Y.hat, propensity = forest$W.hat
  ),
  arguments[2]
)
