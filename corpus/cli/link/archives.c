// Does real work with Lua, zlib and SQLite, and refers to the host's `stderr` and `environ`.
#include <lua5.4/lauxlib.h>
#include <lua5.4/lualib.h>
#include <sqlite3.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

extern char **environ;

static const char script[] =
    "local words = {}\n"
    "for i = 1, 20000 do words[i] = ('%x'):format(i * 2654435761 % 65521) end\n"
    "table.sort(words)\n"
    "local step = coroutine.wrap(function() coroutine.yield(math.sin(1)) end)\n"
    "print(step(), pcall(error, 'caught'))\n"
    "return table.concat(words, ' ')";
static const char query[] =
    "create table t as with recursive n(i) as (select 1 union all select i + 1 from n limit 5000)"
    "  select i, i * i % 97 as k from n;"
    "create index by_k on t(k);"
    "select k, count(*), sum(i), rank() over (order by sum(i)) from t group by k limit 3;"
    "create virtual table notes using fts5(body);"
    "insert into notes values ('linked in memory'), ('linked on disk');"
    "select body from notes where notes match 'memory';";

static int print_row(void *unused, int count, char **values, char **names) {
  for (int i = 0; i < count; i++) printf("%s=%s ", names[i], values[i]);
  return puts("") < 0;
}

int main(int count, char **arguments, char **variables) {
  lua_State *state = luaL_newstate();
  luaL_openlibs(state);
  if (luaL_dostring(state, script)) return 1;
  size_t size;
  const Bytef *text = (const Bytef *)lua_tolstring(state, -1, &size);

  uLongf packed_size = compressBound(size), unpacked_size = size;
  Bytef *packed = malloc(packed_size), *unpacked = malloc(size);
  if (compress2(packed, &packed_size, text, size, 9) != Z_OK) return 2;
  if (uncompress(unpacked, &unpacked_size, packed, packed_size) != Z_OK) return 3;
  if (memcmp(text, unpacked, size)) return 4;
  printf("%zu bytes pack to %lu, crc %lx\n", size, packed_size, crc32(0, packed, packed_size));

  sqlite3 *database;
  if (sqlite3_open(":memory:", &database) || sqlite3_exec(database, query, print_row, 0, 0)) return 5;

  for (int i = 1; i < count; i++) fprintf(stderr, "argument %s\n", arguments[i]);
  return variables == environ ? 42 : 6;
}
