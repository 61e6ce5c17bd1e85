-- Tables, indexes, a trigger, joins, windows, recursion, JSON, text search and an error.
create table city(id integer primary key, name text unique collate nocase, people int check (people > 0));
create table log(entry);
create trigger noted after update on city begin insert into log values (old.name || ' grew'); end;
with recursive n(i) as (select 1 union all select i + 1 from n where i < 40)
insert into city select i, printf('city %03d', i), i * i % 97 + 1 from n;
create index by_people on city(people);
begin;
update city set people = people + 1 where name like '%00_';
delete from city where id in (select id from city order by people desc limit 3);
commit;
.mode box
select a.people % 3 as kind, count(*), round(avg(b.people), 2) from city a left join city b on b.id = a.id + 1 group by 1;
select name, rank() over (order by people), sum(people) over (rows 2 preceding) from city limit 3;
select json_extract('{"a": [1, 2]}', '$.a[1]'), date('2024-02-29', '+1 year'), group_concat(entry) from log;
create virtual table notes using fts5(body);
insert into notes values ('the quick brown fox');
select highlight(notes, 0, '[', ']') from notes where notes match 'qui*';
alter table city rename column people to inhabitants;
pragma integrity_check;
