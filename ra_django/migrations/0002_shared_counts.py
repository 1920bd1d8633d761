from typing import Any

from django.db import migrations, models

from ra_django.conf import secret_ids


def note_secret_keys(apps: Any, schema_editor: Any) -> None:
    overrides = apps.get_model('ra_django', 'ClientOverride').objects.using(schema_editor.connection.alias)
    overrides.filter(client__regex='^(key|field):').update(secret_ids=' '.join(secret_ids()[:25]))


class Migration(migrations.Migration):

    dependencies = [
        ('ra_django', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='Host',
            fields=[
                ('id', models.CharField(max_length=16, primary_key=True, serialize=False)),
                ('machine', models.CharField(max_length=16)),
                ('first_seen', models.DateTimeField()),
                ('last_seen', models.DateTimeField()),
            ],
            options={
                'default_permissions': (),
            },
        ),
        migrations.CreateModel(
            name='SharedCount',
            fields=[
                ('name', models.CharField(max_length=26, primary_key=True, serialize=False)),
                ('log', models.TextField()),
                ('expires', models.FloatField()),
                ('changed', models.FloatField(db_index=True)),
            ],
            options={
                'default_permissions': (),
            },
        ),
        migrations.AddField(
            model_name='clientoverride',
            name='secret_ids',
            field=models.CharField(blank=True, db_default='', default='', editable=False, max_length=200),
        ),
        migrations.RunPython(note_secret_keys, migrations.RunPython.noop, hints={'model_name': 'clientoverride'}),
    ]
