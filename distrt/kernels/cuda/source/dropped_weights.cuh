// The numbers of an attention's dropout op. Its stretches count rows of weights.
struct Dropout {
    u64 site_offset, threshold, run, stride, row;
    double gain;

    DEVICE u64 key(const i64* context) const { return mix(context[0] + site_offset); }

    // Where a micro-batch's row lies in the full batch.
    DEVICE u64 place(u64 own, const i64* context) const {
        return run ? own / run * stride + own % run + context[1] * row : own;
    }
};
