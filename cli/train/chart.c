#include "cli/train/chart.h"

#include <math.h>

enum { WIDTH = 800, HEIGHT = 720, LEFT = 72, RIGHT = 776, MOST_POINTS = 700, STEP_TICKS = 6 };

/* The panels share the axis of steps. */
typedef struct {
    int top, bottom, ticks;
    struct {
        CurveKind kind;
        const char *name, *colour;
    } lines[2];
} Panel;

static const Panel panels[] = {
    {44, 360, 6, {{CURVE_LOSS, "training loss", "#2563eb"}, {CURVE_VAL_LOSS, "validation loss", "#ea580c"}}},
    {420, 520, 3, {{CURVE_RATE, "learning rate", "#059669"}}},
    {580, 680, 3, {{CURVE_GRAD_NORM, "gradient norm", "#7c3aed"}}},
};

/* In place of the first, since GRPO's loss is near 0 whatever the model has learned. */
static const Panel rewards = {
    44, 360, 6, {{CURVE_REWARD, "reward", "#2563eb"}, {CURVE_VAL_REWARD, "validation reward", "#ea580c"}}};

/* A long curve is drawn through the means of its chunks. */
static Curve thinned(Curve curve) {
    Curve result = {0};
    for (size_t first = 0, size = ceil_div((int64_t)curve.count, MOST_POINTS); first < curve.count; first += size) {
        size_t count = MIN(size, curve.count - first);
        double step = 0, value = 0;
        for (size_t i = first; i < first + count; i++) {
            step += curve.at[i].step;
            value += curve.at[i].value;
        }
        PUSH(&result, (Point){(float)(step / (double)count), (float)(value / (double)count)});
    }
    return result;
}

typedef struct {
    double lo, hi, tick;
} Axis;

/* Ticks are 1, 2 or 5 times a power of ten, and the axis ends on ticks. */
static Axis axis_over(double lo, double hi, int ticks, double least_tick) {
    double rough = MAX((hi - lo) / ticks, least_tick), power = pow(10, floor(log10(rough))), digits = rough / power;
    double tick = power * (digits <= 1 ? 1 : digits <= 2 ? 2 : digits <= 5 ? 5 : 10), first = floor(lo / tick) * tick;
    return (Axis){first, MAX(ceil(hi / tick) * tick, first + tick), tick};
}

static double place(Axis axis, double value, double from, double to) {
    return from + (to - from) * (value - axis.lo) / (axis.hi - axis.lo);
}

static void draw_axes(FILE *file, const Panel *panel, Axis steps, Axis values) {
    for (int i = 0; i <= lround((values.hi - values.lo) / values.tick); i++) {
        double value = values.lo + i * values.tick, y = place(values, value, panel->bottom, panel->top);
        fprintf(file,
                "<path d=\"M%d %.1fH%d\" stroke=\"#e5e7eb\"/><text x=\"%d\" y=\"%.1f\" text-anchor=\"end\">%g</text>\n",
                LEFT, y, RIGHT, LEFT - 8, y + 4, value);
    }
    for (int i = 0; i <= lround(steps.hi / steps.tick); i++)
        fprintf(file, "<text x=\"%.1f\" y=\"%d\" text-anchor=\"middle\">%.0f</text>\n",
                place(steps, i * steps.tick, LEFT, RIGHT), panel->bottom + 18, i * steps.tick);
}

static void draw_curve(FILE *file, const Panel *panel, Curve curve, Axis steps, Axis values, const char *colour) {
    double x = 0, y = 0;
    fprintf(file, "<polyline fill=\"none\" stroke=\"%s\" stroke-width=\"1.5\" stroke-linejoin=\"round\" points=\"",
            colour);
    for (const Point *p = curve.at; p < curve.at + curve.count; p++) {
        x = place(steps, p->step, LEFT, RIGHT);
        y = place(values, p->value, panel->bottom, panel->top);
        fprintf(file, "%.1f,%.1f ", x, y);
    }
    fprintf(file, "\"/>\n<circle cx=\"%.1f\" cy=\"%.1f\" r=\"3\" fill=\"%s\"/>\n", x, y, colour);
}

static void draw_panel(FILE *file, const Panel *panel, const History *history, Axis steps) {
    Curve curves[COUNT(panel->lines)] = {0};
    double lo = INFINITY, hi = -INFINITY;
    for (size_t c = 0; c < COUNT(curves) && panel->lines[c].name; c++) {
        curves[c] = thinned(history->curves[panel->lines[c].kind]);
        for (size_t i = 0; i < curves[c].count; i++) {
            lo = MIN(lo, curves[c].at[i].value);
            hi = MAX(hi, curves[c].at[i].value);
        }
    }
    if (lo > hi) return; /* every step so far was skipped, and has no gradient norm */
    Axis values = axis_over(lo, hi, panel->ticks, hi > 0 ? 1e-3 * hi : 1);
    draw_axes(file, panel, steps, values);
    for (size_t c = 0; c < COUNT(curves); c++) {
        if (!curves[c].count) continue;
        draw_curve(file, panel, curves[c], steps, values, panel->lines[c].colour);
        fprintf(file, "<text x=\"%zu\" y=\"%d\" fill=\"%s\">%s %.4g</text>\n", LEFT + 200 * c, panel->top - 14,
                panel->lines[c].colour, panel->lines[c].name, curves[c].at[curves[c].count - 1].value);
        free(curves[c].at);
    }
}

void chart_draw(const History *history, FILE *file) {
    Curve losses = history->curves[CURVE_LOSS];
    Axis steps = axis_over(0, losses.at[losses.count - 1].step, STEP_TICKS, 1);
    fprintf(file,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" font-family=\"sans-serif\" "
            "font-size=\"13\" fill=\"#374151\">\n"
            "<rect width=\"100%%\" height=\"100%%\" fill=\"white\"/>\n",
            WIDTH, HEIGHT);
    for (size_t i = 0; i < COUNT(panels); i++)
        draw_panel(file, !i && history->curves[CURVE_REWARD].count ? &rewards : &panels[i], history, steps);
    fprintf(file, "<text x=\"%d\" y=\"%d\" text-anchor=\"middle\">step</text>\n</svg>\n", (LEFT + RIGHT) / 2,
            HEIGHT - 6);
}
