// What `counting.c` adds to the runtime's interface. cffi parses this file too.

// What a batch would take. Work is in cycles, by the rough prices in `counting.c` and `counting.py`.
typedef struct {
    int64_t rounds;
    int64_t tasks;  // of the longest round
    int64_t steals; // times that a thread took tasks from another's range
    int64_t looks;  // at other threads' counters, that found nothing
    double work;    // of all threads together
    double elapsed;
} lc_counts;

// Of the calling thread's last batch.
lc_counts lc_counted(void);

// A format whose kernels only charge for their work. The caller fills in `input_bytes`.
lc_format lc_counting_format(int32_t quantised);

// Where the calling thread's kernels add up their work, and then their preparation. It is a batch's only argument.
double *lc_charged(void);
