// What clang compiles while it is measured. It shares few templates with train.cpp, so a layout
// gains nothing by fitting the training run too closely.
#include <algorithm>
#include <deque>
#include <future>
#include <iostream>
#include <random>
#include <set>
#include <string>
#include <unordered_map>

template <class Item> double score(std::deque<Item> items, unsigned seed) {
  std::mt19937 engine(seed);
  std::unordered_map<Item, std::multiset<Item>> successors;
  std::shuffle(items.begin(), items.end(), engine);
  for (size_t i = 1; i < items.size(); i++) successors[items[i - 1]].insert(items[i]);
  std::stable_sort(items.begin(), items.end());
  std::gamma_distribution<double> spread(successors[items.back()].size() + 1);
  return spread(engine);
}

int main(int count, char **arguments) {
  std::deque<std::string> words(arguments, arguments + count);
  auto of_words = std::async([&] { return score(words, 1); });
  double of_numbers = score(std::deque<long>(count), 2) + score(std::deque<float>(count), 3);
  std::cout << of_numbers + of_words.get() << '\n';
}
