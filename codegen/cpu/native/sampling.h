// The sampler's entry point. cffi parses this file, so it holds only declarations.

typedef struct {
    double (*uniform)(void *generator); // in [0, 1)
    void *generator;
    float inverse_temperature, min_p;
    double top_p;
    int64_t top_k;
} lc_filters;

// The floats of scratch memory that `lc_choose` needs for this many logits.
int64_t lc_choose_scratch(int32_t size);

// Gives a token, or -1 if the largest logit is not finite.
int32_t lc_choose(const lc_filters *filters, const float *logits, int32_t size, float *scratch);
