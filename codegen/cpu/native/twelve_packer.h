// Packs `count` rows of bf16 weights as `twelve_bits.h` describes. cffi parses this file, so it holds only declarations.

// Adds to `found` the rows' escapes, and the bytes of the lists that spill.
void lc_survey(const uint8_t *rows, int64_t count, int64_t inputs, int64_t *found);

// Fills zeroed panels, and the `room` bytes of `spill`, which will lie `distance` bytes from the first panel.
// Gives whether the lists fit, as they do unless the rows have changed since their survey.
int32_t lc_pack(const uint8_t *rows, int64_t count, int64_t inputs, uint8_t *panel, uint8_t *spill, int64_t room,
                int64_t distance);
