// The program that the recipes and the docs' examples optimise. It counts words and numbers.
#include <ctype.h>
#include <stdio.h>

enum kind { SPACE, LETTER, DIGIT, OTHER };

__attribute__((noinline)) enum kind classify(int byte) {
  if (isspace(byte)) return SPACE;
  if (isalpha(byte)) return LETTER;
  return isdigit(byte) ? DIGIT : OTHER;
}

__attribute__((noinline)) void count_words(FILE *file, long counts[]) {
  enum kind last = SPACE;
  for (int byte; (byte = getc(file)) != EOF;) {
    enum kind kind = classify(byte);
    if (kind != last) counts[kind]++;
    last = kind;
  }
}

int main(int count, char **arguments) {
  FILE *file = count > 1 ? fopen(arguments[1], "r") : stdin;
  if (!file) {
    perror(arguments[1]);
    return 1;
  }
  long counts[OTHER + 1] = {0};
  count_words(file, counts);
  printf("%ld words, %ld numbers\n", counts[LETTER], counts[DIGIT]);
}
