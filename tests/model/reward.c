/* The number that --reward number finds in a text. */
#include "model/objectives/reward.h"
#include "tests/support/tap.h"

int main(void) {
    static const char *const cases[][2] = {
        {"3 + 4 = 7.", "7"},
        {"#### 1,234,567", "1234567"},
        {"1,2", "2"},
        {"1,2345", "2345"},
        {"$007.50!", "7.5"},
        {"10.0", "10"},
        {"100", "100"},
        {"it is -5", "-5"},
        {"it is −5", "-5"},
        {"8-5", "5"},
        {"(8)-5", "5"},
        {"-0.0", "0"},
        {"0.25", ".25"},
        {"about .25", ".25"},
        {"is.25", "25"},
        {"so...25", "25"},
        {"12345678901234567891", "12345678901234567891"},
        {"none", "(none)"},
        {"", "(none)"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        SCOPED char *number = last_number(bytes_of(cases[i][0]));
        tap_ok(!strcmp(number ? number : "(none)", cases[i][1]), "the last number of \"%s\" is %s", cases[i][0],
               cases[i][1]);
    }
    return tap_done();
}
