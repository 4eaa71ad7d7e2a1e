const MIN_INTERVAL_MS = 80;
const IDLE_RATIO = 10;

// Returns a function that runs `callback` now, or once the interval since its last run has elapsed.
// The interval grows with the run time, so that a long answer cannot take the CPU from the model.
export function throttleCallback(callback) {
  let timer = null;
  let nextRunTime = 0;
  const runCallback = () => {
    clearTimeout(timer);
    timer = null;
    const startTime = performance.now();
    callback();
    const endTime = performance.now();
    nextRunTime = endTime + Math.max(MIN_INTERVAL_MS, IDLE_RATIO * (endTime - startTime));
  };
  return () => {
    const delay = nextRunTime - performance.now();
    if (delay > 0) timer ??= setTimeout(runCallback, delay);
    else runCallback();
  };
}
