# grf's causal forest, timed as worker.py times the Python libraries.
# Arguments are name=value. The working directory holds each array as doubles, column by column.
pairs <- strsplit(commandArgs(trailingOnly = TRUE), "=")
order <- setNames(lapply(pairs, function(pair) type.convert(pair[2], as.is = TRUE)), sapply(pairs, `[`, 1))
now <- function() as.numeric(Sys.time())
emit <- function(step, name, value) {
  cat(sprintf('{"step": "%s", "%s": %.6g}\n', step, name, value), file = "events", append = TRUE)
}
invisible(loadNamespace("grf"))
emit("import", "first", now() - order$launched)

read <- function(name) if (file.exists(name)) readBin(name, "double", file.size(name) / 8)
for (name in c("y", "z", "expected", "propensity", "group", "truth", "true_ate")) assign(name, read(name))
x <- matrix(read("x"), length(y))
new <- matrix(read("new"), order$new_rows)
given <- order$centring == "given"

effects <- function(forest, rows = NULL) {
  predict(forest, rows, estimate.variance = TRUE, num.threads = order$threads)
}
fit <- function() {
  forest <- grf::causal_forest(
    x, y, z, Y.hat = if (given) expected, W.hat = if (given) propensity,
    num.trees = order$trees, num.threads = order$threads, compute.oob.predictions = FALSE, seed = 1
  )
  # Kept as compute.oob.predictions would keep them, so that the averages need no second pass.
  kept <- c("predictions", "debiased.error", "excess.error")
  forest[kept] <- effects(forest)[kept]
  forest
}
methods <- list(
  "new rows" = function(forest) effects(forest, new)$predictions,
  "one row" = function(forest) effects(forest, new[1, , drop = FALSE]),
  ate = function(forest) grf::average_treatment_effect(forest)[["estimate"]]
)
if (order$every_method) methods <- c(methods, list(
  gate = function(forest) {
    lapply(unique(group), function(level) grf::average_treatment_effect(forest, subset = group == level))
  },
  projection = function(forest) grf::best_linear_projection(forest, x[, 1]),
  forest_weights = function(forest) grf::get_forest_weights(forest, new[1:100, ], num.threads = order$threads),
  importance = grf::variable_importance,
  save = function(forest) saveRDS(forest, "fit", compress = FALSE),
  load = function(forest) readRDS("fit")
))

peak_megabytes <- function() {
  as.numeric(gsub("\\D", "", grep("VmHWM", readLines("/proc/self/status"), value = TRUE))) / 1024
}
seen <- c()
kept <- list()
timed <- function(step, call) {
  if (step %in% names(kept)) return(kept[[step]])
  began <- now()
  result <- call()
  seconds <- now() - began
  emit(step, if (step %in% seen) "warm" else "first", seconds)
  if (step == "fit" && !step %in% seen) emit(step, "peak MB", peak_megabytes())
  if (step == "new rows" && !is.null(truth)) emit(step, "error", sqrt(mean((result - truth)^2)))
  if (step == "ate" && !is.null(true_ate)) emit(step, "error", abs(result - true_ate))
  if (step == "save") emit(step, "file MB", file.size("fit") / 1e6)
  if (!step %in% seen && seconds > order$long) {
    emit(step, "warm", seconds)
    kept[step] <<- list(result)
  }
  seen <<- union(seen, step)
  result
}
one_pass <- function() {
  forest <- timed("fit", fit)
  for (step in names(methods)) timed(step, function() methods[[step]](forest))
}

one_pass()
began <- now()
for (pass in seq_len(order$passes)) {
  one_pass()
  if (now() - began > order$enough) break
}
